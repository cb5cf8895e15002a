# Laid out as FeatureBench's images are, with a virtual environment standing in for conda's.
FROM engine-test-base:1
COPY . /opt/build
RUN bash /opt/build/install.sh
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/build/wheels PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /testbed
