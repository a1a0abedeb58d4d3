"""Work that is pushed to a spider as messages."""
