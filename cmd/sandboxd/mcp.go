package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/mcp"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

func mcpCommand() *cli.Command {
	return &cli.Command{
		Name:  "mcp",
		Usage: "be an MCP server on stdin and stdout",
		Flags: append(settingFlags(config.Workspaces, config.Jobs, config.ImageCache, config.Installs, config.Capacity),
			&cli.StringFlag{Name: "identity", Usage: "work in this `NAME`'s lasting workspace; by default in one that is deleted at exit"}),
		Action: withRunner(mode{serving: true, noArgs: true}, serveMCP),
	}
}

func serveMCP(ctx context.Context, cmd *cli.Command, a *app) (err error) {
	// In the run directory, a workspace is this process's alone and goes with it, even after kill -9.
	// Its name is new too, or it would be told of an earlier process's lost REPLs.
	parent, name := a.data.Run, rand.Text()
	if cmd.IsSet("identity") {
		parent, name = a.data.Path, cmd.String("identity")
	}
	identity, err := workspace.TokenIdentity(name)
	if err != nil {
		return fmt.Errorf("--identity: %w", err)
	}
	workspaces, err := a.openWorkspaces(parent)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, workspaces.Close()) }()
	return mcp.New(a.config, a.runner).ServeStdio(ctx, workspaces, identity)
}
