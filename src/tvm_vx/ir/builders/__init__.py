"""Making nodes, from single operators up to whole layers."""
