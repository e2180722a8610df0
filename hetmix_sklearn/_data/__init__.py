"""The input layer: conversion, shapes, validity, and errors that travel with the data."""
