weft_add_sample(weft-daq-collect NO_INSTALL)
