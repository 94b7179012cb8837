from paddle_trainer.compat.parallel import clear_gradients as clear_gradients
