weft_add_sample(weft-daq-readout NO_INSTALL)
