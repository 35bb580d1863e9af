# Only the services, for `baton up serve` and `baton trainer serve`. Add model=NAME for another model.
model: HuggingFaceTB/SmolLM2-135M-Instruct
