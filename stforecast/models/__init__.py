"""Models, which map a Batch to a forecast. `base` has their contract, and `registry` lists them."""
