weft_add_sample(weft-object-server NO_INSTALL)
