"""For the programs that tests start. Full collections take a quarter of their imports' time."""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
