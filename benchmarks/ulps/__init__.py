"""The accuracy of each float op, in ulps."""
