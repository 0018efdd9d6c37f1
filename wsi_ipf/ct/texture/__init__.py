"""Six patterns of diffuse lung disease, from texture features."""
