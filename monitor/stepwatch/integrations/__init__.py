"""One thin module for each framework. A framework is imported only when its module is."""
