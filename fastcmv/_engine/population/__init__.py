"""The terms of ``population=``: those of the law of X given the common noise B.

`choice` says which particles stand for that law. They are the filter's own (`own_cloud`), one more
cloud (`shared_cloud`), or a crowd for each particle (`crowds`).
"""
