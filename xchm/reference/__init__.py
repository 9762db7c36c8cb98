"""Labels onto a cube's grid."""
