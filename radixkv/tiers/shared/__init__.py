"""The tier that machines share, on Valkey or S3. It lies outside the tree."""
