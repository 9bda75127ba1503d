"""What the backends that leave this process have in common. Not a public interface."""
