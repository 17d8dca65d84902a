"""Pure decisions: a snapshot and the time go in, a plan comes out."""
