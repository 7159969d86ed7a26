"""Where elements lie and who owns them: integer arithmetic only."""
