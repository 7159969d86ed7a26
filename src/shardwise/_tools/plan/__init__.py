"""Predicts a job's memory and traffic under each strategy, without its weights or its ranks."""

from shardwise._tools.plan.planner import plan

__all__ = ["plan"]
