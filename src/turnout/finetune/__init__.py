"""`turnout finetune`: LoRA on a frozen model, which may be quantised, and what it did to the routing."""
