"""OpenAI's API: from a request to a prompt, and from tokens to an answer in the request's shape."""
