"""Plans a trainer's memory, and holds it to a budget. The forecasts come from `paddle_trainer.planning`."""
