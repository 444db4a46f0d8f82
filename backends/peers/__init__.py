"""Other libraries behind the backend protocol, each running its stock operators."""
