"""`crosslane serve`: the engine behind the HTTP APIs of OpenAI, Cohere, Jina and TEI."""
