"""The OpenAI routes: their requests, their answers, and tool calls in a stream."""
