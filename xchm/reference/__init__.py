"""Read reference data, such as LiDAR and field plots, and turn it into labels on a grid."""
