"""Training: `finetune` and its parts.

`finetune` reads and splits the data, resolves a `TrainingPlan`, and runs the plan's stages in
order. Each stage ends by calibrating the model and saving it to the `RunDirectory`. To add a stage,
see `pestzoo.training.stages`.
"""
