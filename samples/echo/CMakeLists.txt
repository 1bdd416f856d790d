weft_add_sample(weft-echo NO_INSTALL)
