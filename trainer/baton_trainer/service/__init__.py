"""The trainer service: policy, reference and critic on FSDP2, as Ray worker groups behind gRPC."""
