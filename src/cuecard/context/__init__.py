"""What joins a prompt from outside the agent: rules, skills, files and MCP."""
