"""Pure decisions about machines: a snapshot and the time go in, steps come out."""
