weft_add_sample(weft-daq-consume NO_INSTALL)
