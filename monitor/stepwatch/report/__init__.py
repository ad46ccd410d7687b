"""An incident for the eye. The dashboard's incident page and `stepwatch report` are made from the same parts."""
