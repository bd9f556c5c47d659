"""The captioner's modules. They know no files, commands or DeepSpeed."""
