"""What a run stores: stages, checkpoints and manifests."""
