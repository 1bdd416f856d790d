weft_add_sample(weft-object-client NO_INSTALL)
