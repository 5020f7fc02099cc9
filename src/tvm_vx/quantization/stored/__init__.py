"""Plans as files that users keep and edit."""
