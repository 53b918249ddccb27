# Marks this folder as a package, so that its rules can be loaded.
