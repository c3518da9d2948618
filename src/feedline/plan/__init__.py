"""The planner. It knows no stage, only an `Order`."""
