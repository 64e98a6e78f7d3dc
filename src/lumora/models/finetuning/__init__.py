"""LoRA fine-tuning. `finetune.py` is the entry point, and uses the other modules in this order:

1. `reading.py` reads a data file, with `json_records.py` or `tables.py`. `record_formats.py`
   turns each record into one of the types in `dataset.py`.
2. `examples.py` tokenizes the records and masks the loss, and `batches.py` pads and shuffles them.
3. `training_loop.py` minimises the loss in `objective.py`, and `run_folder.py` saves the run.
"""
