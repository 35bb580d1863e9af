"""OpenAI's requests and answers, for a balancer's routes and for an agent in training."""
