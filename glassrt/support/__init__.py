"""What every layer uses: errors, element types, files and units."""
