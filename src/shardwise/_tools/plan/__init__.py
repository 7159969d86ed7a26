"""Predicts a job's memory, traffic and time, without its weights or its ranks."""

from shardwise._tools.plan.planner import plan

__all__ = ["plan"]
