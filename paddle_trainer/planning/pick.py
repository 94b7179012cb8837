from paddle_trainer.planning.budget import Pick as Pick
