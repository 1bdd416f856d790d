weft_add_sample(weft-kv-cache LIBRARIES ${CMAKE_DL_LIBS})
