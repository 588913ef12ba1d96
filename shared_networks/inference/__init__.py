"""From a scan to a mask on its grid."""
