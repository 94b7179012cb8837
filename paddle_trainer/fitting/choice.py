from paddle_trainer.levers.choice import Choice as Choice
