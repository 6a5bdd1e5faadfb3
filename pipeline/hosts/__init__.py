"""Our stacks inside other frameworks. Import the one that you use: `adk`, `langchain`, `genai`."""
