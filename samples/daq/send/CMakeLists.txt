weft_add_sample(weft-daq-send NO_INSTALL)
