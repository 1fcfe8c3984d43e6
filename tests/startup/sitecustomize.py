"""Every Python that a test starts runs this. Frequent garbage collection is a third of the time that imports take."""

import gc

gc.set_threshold(200_000)
