"""The Triton forms of the operators. Importing any of these modules imports Triton."""
