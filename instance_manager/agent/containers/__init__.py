"""Running an attempt in a container, through Apptainer."""
