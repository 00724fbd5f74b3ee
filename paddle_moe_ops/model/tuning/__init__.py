"""Fine-tuning with LoRA: from a user's file to examples, the training loop, and the state that resumes it."""
