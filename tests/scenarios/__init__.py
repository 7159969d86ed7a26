"""Ordinary training programs that sharding libraries tend to get wrong."""
